"""Socket work shared by front ends and backends."""
