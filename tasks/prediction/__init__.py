"""Batch prediction, which has three stages:

1. `planning` lists the sources, splits the listing into chunks, and finds those that have changed.
2. `pending` scores each of those chunks with `predictor`, and stores its rows as a part.
   On a Ray target, `ray_tasks` hands the chunks' files to the actors of `ray_cluster`.
3. `publishing` merges the parts into the output, and checks for drift.

If the last stage finds the sidecar damaged, it goes through all three once more.

With `append`, the first stage leaves out the files that `history` knows, and the last one moves the
parts into the history, whose new rows it adds to the output.
"""
