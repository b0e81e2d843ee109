#include "probes/model.h"

#include "tool/demo/demo.h"

static void run_stand_in(const demo_layer *layer, const demo_pass *pass, hk_kernel *kernel,
                         const hipkv_tensor *out, int columns_a_thread) {
    const int32_t columns = (int32_t)out->strides[0], most = HK_MODEL_THREADS * columns_a_thread;
    const hk_model_params params = {.requests = pass->requests.data,
                                    .positions = pass->positions.data,
                                    .out = out->data,
                                    .dtype = out->dtype,
                                    .columns = columns,
                                    .row_blocks = (columns + most - 1) / most,
                                    .compression = layer->job->model.compression,
                                    .completed = pass->completed.data};
    HIP_MUST(probe_launch(kernel, out->shape[0] * params.row_blocks, &params, &layer->launch));
}

void run_model(const demo_layer *layer, const demo_pass *pass) {
    run_stand_in(layer, pass, &hk_model_activations_kernel, &pass->activations, HK_MODEL_RUN);
}

void run_selection(const demo_layer *layer, const demo_pass *pass) {
    run_stand_in(layer, pass, &hk_model_choices_kernel, &pass->choices, 1);
    must_succeed(hipkv_index_to_slot(
        &HIPKV_MAKE(hipkv_index_to_slot_args, .table = &layer->chosen_from->table,
                    .indices = pass->choices, .requests = pass->requests,
                    .slots = pass->chosen.slots, .counts = pass->chosen.lengths),
        &layer->launch));
}
