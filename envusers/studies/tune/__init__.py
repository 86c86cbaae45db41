"""`envusers tune`: which of these settings is the cheapest that carries the load?"""
