from proxy.backends.zeromq.command import hub_command

hub_command()
