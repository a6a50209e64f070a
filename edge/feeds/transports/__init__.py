"""Transports, which receive a feed's bytes over UDP, TCP, a serial port or ZeroMQ.

Each transport implements `interface.Transport`, so that the code that follows it is independent of
the protocol.
"""
