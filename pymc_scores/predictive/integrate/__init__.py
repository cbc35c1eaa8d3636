"""Stage 2: integrate latents out as the protocol allows, and compile what is left."""
