"""How mqproxy bears many connections, deep backlogs, floods and switches."""
