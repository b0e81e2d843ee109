/* hipkv: paged KV cache and MLA attention kernels. Start with launch.h. */
#ifndef HIPKV_H
#define HIPKV_H

#include "address.h"
#include "attention.h"
#include "block_table.h"
#include "cache.h"
#include "candidates.h"
#include "compressor.h"
#include "cost_table.h"
#include "dense_attention.h"
#include "device.h"
#include "fixed_shape.h"
#include "format_info.h"
#include "indexer.h"
#include "indices.h"
#include "kpool.h"
#include "kv_cache.h"
#include "launch.h"
#include "merge.h"
#include "mla_cache.h"
#include "norm.h"
#include "pool.h"
#include "rotation.h"
#include "slice_update.h"
#include "status.h"
#include "step.h"
#include "tensor.h"
#include "topk.h"

#endif
