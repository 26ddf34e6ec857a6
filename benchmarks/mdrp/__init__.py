"""Dispatch quality on the public Meal Delivery Routing Problem instances (grubhub/mdrplib)."""
