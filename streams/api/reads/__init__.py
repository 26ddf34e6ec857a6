"""The endpoints that read the projection."""

from . import operations, order_list, orders, parties

ENDPOINTS = (*operations.ENDPOINTS, *orders.ENDPOINTS, *order_list.ENDPOINTS, *parties.ENDPOINTS)
