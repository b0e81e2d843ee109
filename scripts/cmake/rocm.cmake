# Finds HIP's headers, and sets rocm_hints to the folders where ROCm may be.
set(rocm_hints $ENV{ROCM_PATH} /opt/rocm)
find_path(HIPKV_HIP_INCLUDE_DIR hip/hip_runtime_api.h
    HINTS ${rocm_hints} PATH_SUFFIXES include REQUIRED DOC "Holds HIP's headers")
