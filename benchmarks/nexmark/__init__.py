"""Nexmark: an auction site's people, auctions and bids, and the queries that stream engines are compared on."""
