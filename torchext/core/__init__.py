"""What every layer needs: errors, scopes, trees, frames, and the ways to run code again."""
