# Finds HIP's headers, and sets rocm_hints to the folders where ROCm may be.
set(rocm_hints $ENV{ROCM_PATH})

# A ROCm from pip tells its root. While pip builds a wheel, it hides the installed packages through
# these two variables, and that would hide ROCm from its own command.
find_program(HIPKV_ROCM_SDK rocm-sdk DOC "The command of a ROCm that pip installed")
if(HIPKV_ROCM_SDK)
    execute_process(COMMAND ${CMAKE_COMMAND} -E env --unset=PYTHONPATH --unset=PYTHONNOUSERSITE
        ${HIPKV_ROCM_SDK} path --root OUTPUT_VARIABLE rocm_root OUTPUT_STRIP_TRAILING_WHITESPACE)
    list(APPEND rocm_hints ${rocm_root})
endif()
list(APPEND rocm_hints /opt/rocm)

set(rocm_advice "Set ROCM_PATH to ROCm's root. For a ROCm from pip, install rocm[devel]; its root is \
then $(rocm-sdk path --root).")
find_path(HIPKV_HIP_INCLUDE_DIR hip/hip_runtime_api.h
    HINTS ${rocm_hints} PATH_SUFFIXES include DOC "Holds HIP's headers")
if(NOT HIPKV_HIP_INCLUDE_DIR)
    message(FATAL_ERROR "hip/hip_runtime_api.h was not found. ${rocm_advice}")
endif()
