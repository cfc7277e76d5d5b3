"""The private names of transformers' `Trainer`, and of TRL's trainers."""
