#include "probes/model.h"

#include "tool/demo/demo.h"

static void run_stand_in(const demo_layer *layer, const demo_pass *pass, const hipkv_tensor *out,
                         hk_model_output output) {
    if (!out->data)
        return;
    const int32_t columns = (int32_t)out->strides[0], most = HK_MODEL_THREADS * HK_MODEL_RUN;
    const hk_model_params params = {.requests = pass->requests.data,
                                    .positions = pass->positions.data,
                                    .out = out->data,
                                    .dtype = out->dtype,
                                    .columns = columns,
                                    .row_blocks = (columns + most - 1) / most,
                                    .output = output,
                                    .compression = layer->job->model.compression,
                                    .completed = pass->completed.data};
    HIP_MUST(
        probe_launch(&hk_model_kernel, out->shape[0] * params.row_blocks, &params, &layer->launch));
}

void run_model(const demo_layer *layer, const demo_pass *pass) {
    run_stand_in(layer, pass, &pass->activations, HK_FOR_ATTENTION);
    run_stand_in(layer, pass, &pass->indexer.activations, HK_FOR_INDEXER);
    run_stand_in(layer, pass, &pass->projections, HK_FOR_COMPRESSORS);
}
