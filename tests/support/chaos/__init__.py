"""Faulty tasks on a cluster that is harmed meanwhile, under the stand-in driver: `make chaos`."""
