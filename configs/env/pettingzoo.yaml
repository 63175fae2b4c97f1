recipe: tuned
