"""`meshplan.trainer`: transformers' `Trainer` and TRL's trainers under a plan."""
