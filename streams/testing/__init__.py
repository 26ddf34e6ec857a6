"""Runs the rules and the policies in memory, for tests that need no servers."""

lazy from .engine import Engine
lazy from .receipt import EngineReceipt
lazy from .views import Balance, Order, OrderCharge, OrderLine, OverdueOrder

__all__ = [
    "Balance",
    "Engine",
    "EngineReceipt",
    "Order",
    "OrderCharge",
    "OrderLine",
    "OverdueOrder",
]
