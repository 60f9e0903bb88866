"""`train --model anomaly`: a detector that learns from healthy running alone."""
