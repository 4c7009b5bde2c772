"""Modes of a posterior, and the Gaussians that its curvature gives there."""
