"""This package serves the dashboard and Prometheus' metrics, and renders reports as web pages."""
