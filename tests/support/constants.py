"""The private constants that tests change, so that a limit is reached or a wait ends soon.

They are named only here. When one is moved or renamed, no test has to change.
"""

_PLACES = {
    "clore_timeout_seconds": "tasks.jobs.backends.clore.api._TIMEOUT_SECONDS",
    "clore_tries": "tasks.jobs.backends.clore.api._MAX_TRIES",
    "clore_rate_limit_seconds": "tasks.jobs.backends.clore.api._RATE_LIMIT_SECONDS",
    "shell_timeout_seconds": "tasks.jobs.backends.shell._TIMEOUT_SECONDS",
    "host_retry_seconds": "tasks.jobs.backends.remote._RETRY_SECONDS",
    "sent_pack_bytes": "tasks.jobs.job_files._SECTION_BYTES",
    "download_backoff_seconds": "tasks.storage.downloads._BACKOFF_SECONDS",
    "s3_range_bytes": "tasks.storage.s3._WINDOW_BYTES",
    "pack_bytes": "tasks.data.pixel_cache._MAX_PACK_BYTES",
    "always_checked_bytes": "tasks.runtime.home._ALWAYS_READ_BYTES",
    "gpu_driver_files": "tasks.runtime.machine._DRIVER_DEVICES",
    "review_fitted_images": "tasks.review.suspects._MAX_FITTED_IMAGES",
    "calibration_images": "tasks.evaluation.held_out._MAX_VALIDATION_IMAGES",
    "cascade_groups": "tasks.evaluation.cascade._MIN_GROUPS",
    "ray_task_pixels": "tasks.prediction.ray_tasks._CPU_TASK_PIXELS",
    "ray_gpu_task_pixels": "tasks.prediction.ray_tasks._GPU_TASK_PIXELS",
    "rows_per_file": "tasks.prediction.parts._ROWS_PER_FILE",
    "registry_lock_poll_seconds": "tasks.registry.lock._POLL_SECONDS",
    "registry_page_size": "tasks.registry.registry._PAGE_SIZE",
    "run_labelling_seconds": "deployments.stack.dead_runs._LABELLING_SECONDS",
    "cpu_info_file": "model_zoo.cpu._CPU_INFO",
    "bfloat16_networks": "model_zoo.cpu._VALIDATED_NETWORKS",
    "dinov2_depth": "model_zoo.networks.dinov2._DEPTH",
    "dinov2_pooled_blocks": "model_zoo.networks.dinov2._POOLED_BLOCKS",
    "detector_blocks": "model_zoo.networks.detector._BLOCKS",
    "detector_pixels": "tasks.data.normal_class._MAX_PIXELS",
    "detector_images": "tasks.data.normal_class._MIN_IMAGES_AT_ANY_SIZE",
    "second_backbone": "tasks.tuning.candidates._SECOND_BACKBONE",
    "convnet_sizes": "tasks.tuning.candidates._CONVNET_SIZES",
    "convnet_max_epochs": "tasks.tuning.candidates._CONVNET_MAX_EPOCHS",
    "local_head_steps": "model_zoo.probe.local_head._MIN_STEPS",
    "head_iterations": "model_zoo.probe.regression._MAX_ITERATIONS",
    "head_many_classes": "model_zoo.probe.regression._MANY_CLASSES",
    "head_chunk_images": "model_zoo.probe.regression._CHUNK_IMAGES",
    "head_penalties": "model_zoo.probe.fitting._PENALTIES",
    "trainer_heartbeat_seconds": "model_zoo.trainer.progress._INTERVAL_SECONDS",
    "probe_heartbeat_seconds": "model_zoo.trainer.probe_job._HEARTBEAT_SECONDS",
    "direct_load_bytes": "model_zoo.trainer.batches._MAX_DIRECT_LOAD_BYTES",
}


def set_constants(monkeypatch, **values):
    for name, value in values.items():
        monkeypatch.setattr(f"pixkiln.{_PLACES[name]}", value)
