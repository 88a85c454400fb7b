"""The linear probe: a frozen backbone's features, and a head that is fitted to them."""
