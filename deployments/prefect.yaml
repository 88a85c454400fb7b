# `pixkiln up` and `pixkiln deploy` register these. The code is installed on each worker, so there
# is nothing to pull. forms.py says which of them have a short form.
name: pixkiln
pull: []

definitions:
  job_variables: &job_variables
    env:
      PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"

deployments:
  - name: cifar
    entrypoint: pixkiln.flows.train
    description: Train on CIFAR-10, and register the model as cifar10.
    tags: [pixkiln]
    parameters:
      dataset: cifar10
      name: cifar10
    work_pool:
      name: gpu
      job_variables: *job_variables

  - name: custom
    entrypoint: pixkiln.flows.train
    description: Train on your own images. The form's JSON tab takes all other parameters.
    tags: [pixkiln]
    parameters: {}
    work_pool:
      name: gpu
      job_variables: *job_variables

  - name: retrain
    entrypoint: pixkiln.flows.train
    description: >-
      Retrain on your own images when they have changed. Set dataset, then switch the schedule on.
    tags: [pixkiln]
    parameters:
      dataset: ""
      skip_unchanged: true
    schedules:
      - slug: retrain
        cron: "0 3 * * 1"
        active: false
    work_pool:
      name: gpu
      # pixkiln limits this queue to one run at a time. A limit on the deployment would use a
      # lease, and a lease that expires while the server is down would end a healthy run.
      work_queue_name: retrain
      job_variables: *job_variables

  - name: search
    entrypoint: pixkiln.flows.tune
    description: Search for better hyperparameters, and register the winner.
    tags: [pixkiln]
    parameters: {}
    work_pool:
      name: gpu
      job_variables: *job_variables

  - name: labels
    entrypoint: pixkiln.flows.review
    description: Find likely wrong labels, near-duplicates and outliers in a dataset.
    tags: [pixkiln]
    parameters: {}
    work_pool:
      name: cpu
      job_variables: *job_variables

  - name: models
    entrypoint: pixkiln.flows.compare
    description: Score two models on the same unseen images, and show how they differ.
    tags: [pixkiln]
    parameters: {}
    work_pool:
      name: cpu
      job_variables: *job_variables

  - name: model
    entrypoint: pixkiln.flows.evaluate
    description: Score a registered model on labelled images.
    tags: [pixkiln]
    parameters:
      dataset: cifar10
      model: cifar10
    work_pool:
      name: cpu
      job_variables: *job_variables

  - name: folder
    entrypoint: pixkiln.flows.predict
    description: Label the images in a folder with a registered model.
    tags: [pixkiln]
    parameters:
      model: cifar10
    work_pool:
      name: cpu
      job_variables: *job_variables

  - name: version
    entrypoint: pixkiln.flows.promote
    description: Make a version the champion, or roll back to the previous one.
    tags: [pixkiln]
    parameters: {}
    work_pool:
      name: cpu
      # pixkiln gives this queue the pool's first priority. A worker may also serve it alone.
      work_queue_name: promote
      job_variables: *job_variables

  - name: add
    entrypoint: pixkiln.flows.add_labels
    description: Store labels for a model. Every later training of it uses them.
    tags: [pixkiln]
    parameters: {}
    work_pool:
      name: cpu
      job_variables: *job_variables

  - name: list
    entrypoint: pixkiln.flows.list_labels
    description: Show who gave which label to a model's images, and when.
    tags: [pixkiln]
    parameters: {}
    work_pool:
      name: cpu
      job_variables: *job_variables

  - name: undo
    entrypoint: pixkiln.flows.undo_labels
    description: Withdraw a batch of a model's labels, and keep its record.
    tags: [pixkiln]
    parameters: {}
    work_pool:
      name: cpu
      job_variables: *job_variables

  - name: sample
    entrypoint: pixkiln.flows.sample_labels
    description: Draw a random sample of predictions, to be labelled for an audit.
    tags: [pixkiln]
    parameters: {}
    work_pool:
      name: cpu
      job_variables: *job_variables

  - name: push
    entrypoint: pixkiln.flows.push_labels
    description: Send the images that need review, or an audit's sample, to Label Studio.
    tags: [pixkiln]
    parameters: {}
    work_pool:
      name: cpu
      job_variables: *job_variables

  - name: pull
    entrypoint: pixkiln.flows.pull_labels
    description: Store the new and changed annotations from Label Studio.
    tags: [pixkiln]
    parameters: {}
    work_pool:
      name: cpu
      job_variables: *job_variables

  - name: models
    entrypoint: pixkiln.flows.status
    description: Show each model's champion, its last and next runs, and its problems.
    tags: [pixkiln]
    parameters: {}
    work_pool:
      name: cpu
      job_variables: *job_variables

  - name: version
    entrypoint: pixkiln.flows.reproduce
    description: Train a registered version again, and say whether the weights are identical.
    tags: [pixkiln]
    parameters: {}
    work_pool:
      name: gpu
      job_variables: *job_variables

  - name: rentals
    entrypoint: pixkiln.flows.sweep
    description: End Clore rentals whose run has died. The first rental switches the schedule on.
    tags: [pixkiln]
    parameters: {}
    schedules:
      - slug: sweep
        cron: "*/5 * * * *"
        active: false
    work_pool:
      name: gpu
      job_variables: *job_variables
