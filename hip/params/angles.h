/* What the kernels that do RoPE are told: see rotate.h. */
#ifndef HK_PARAMS_ANGLES_H
#define HK_PARAMS_ANGLES_H

#include "params/views.h"

typedef struct hk_angles {
    int32_t pairs; /* 0 without RoPE */
    int32_t is_adjacent;
    int32_t num_positions;
    int32_t first_column; /* of those that turn, where lanes hold a whole row */
    hk_view positions, cos_sin;
} hk_angles;

#endif
