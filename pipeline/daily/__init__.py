"""The daily loop: check each new partition, train on from the last release, and publish."""
