"""What all ops share: staging, the choice of implementation, gradients and the tuning table."""
