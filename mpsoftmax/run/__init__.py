"""What every training job needs: config, devices, schedule, progress and the run's folder."""
