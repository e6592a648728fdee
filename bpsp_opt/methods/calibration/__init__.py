"""Methods that tilt q towards the loss: LCVB and RSVB."""
