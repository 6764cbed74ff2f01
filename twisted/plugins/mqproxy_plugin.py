from twisted.application.service import ServiceMaker

mqproxy = ServiceMaker(
    "mqproxy",
    "proxy.service.run",
    "A messaging proxy that frees applications from their broker.",
    "mqproxy",
)
