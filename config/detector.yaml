# The detector node's parameters, at their defaults. Copy this file, and pass it as config:=FILE.
# docs/node.md says more about each. [""] is ROS's way to write an empty list.
/**:
  ros__parameters:
    # These may also change while the node runs.
    model: ""               # a model file or a run directory; empty: the bundled model
    class_names: [""]       # of a third-party model, by id, or a .txt file; empty: its own
    size: 0                 # the input's long side; larger finds smaller objects; 0: the model's
    score_threshold: -1.0   # from 0 to 1; -1: the model's own for that size
    classes: [""]           # those to publish; empty: all
    max_rate: 0.0           # frames per second and camera; 0: no limit
    latency_budget_ms: 0.0  # use the largest size at which a frame takes no longer; 0: off
    tracking: false
    depth_scale: 0.0        # metres per unit of depth; 0: 0.001 for 16UC1, and 1 for 32FC1
    ground_height: 0.0      # the ground's z in target_frame, for the cameras without depth

    image_topics: ["image"]   # the cameras share one copy of the model
    image_transport: raw      # or compressed
    detection_topics: [""]    # one per camera; empty: /front/image_raw gives /front/detections
    depth_topics: [""]        # for 3D: one per camera
    camera_info_topics: [""]  # empty: camera_info beside each camera's topic
    depth_camera_info_topics: [""]  # empty: camera_info beside each depth topic
    image_geometry: auto      # or raw, rectified; auto: by the topic's name
    target_frame: ""          # the TF frame of 3D boxes and markers; empty: the image's

    capture_directory: ""   # save the frames with uncertain detections there; empty: off
    capture_quota_mb: 1000  # capturing pauses while that directory holds this much

    provider: auto  # or tensorrt, cuda, cuda-graph, cpu; one that is named must start
    threads: 0      # 0: one for small inputs, and two for large ones
    warm_up_frames: ["640x480", "1280x720"]
    autostart: true
