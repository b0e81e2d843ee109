/* One attention layer of a model, run as an engine runs it. layer.c, indexer.c and compressor.c
 * are the parts to copy. */
#ifndef HK_TOOL_DEMO_H
#define HK_TOOL_DEMO_H

#include "harness/attention_samples.h"
#include "tool/tool.h"

enum { DEMO_MAX_SEQUENCES = 256 };

typedef struct demo_model {
    const char *name, *default_format;
    int heads; /* on one GPU of four */
    int nope_dim, rope_dim, page_size;
    int top_k;
    /* DeepSeek-V4 chooses among rows that each stand for `compression` tokens, and also sees its
     * last `window` tokens. Other models have 1 and 0. */
    int compression, window;
    int indexer_heads;
    int pool_size; /* tokens that kpool makes one indexer key of; 1 without kpool */
    /* Its compressor has no overlap and no bias, its query no norm, and its indexer's keys come
     * from a projection that the model makes. */
    bool is_v41;
} demo_model;

typedef struct demo_format {
    const char *name;
    hipkv_format format;
    hipkv_dtype dtype;
    hipkv_format compressed_format; /* 0 if it is the window's */
} demo_format;

typedef struct demo_job {
    demo_model model;
    demo_format format;
    const char *variant;
    int sequences, steps;
    int replays; /* of the soak */
    int prompt_lengths[DEMO_MAX_SEQUENCES];
} demo_job;

typedef struct paged_cache {
    hipkv_cache cache;
    hipkv_block_table table;
} paged_cache;

typedef struct demo_compressor {
    int first_column; /* of its values among the projections; its gates follow them */
    int ratio;
    uint32_t flags;
    hipkv_tensor gate_bias, value_rings, gate_rings;
    hipkv_norm norm;
} demo_compressor;

typedef struct demo_layer {
    const demo_job *job;
    hipkv_dtype dtype; /* of activations */
    paged_cache tokens, compressed;
    const paged_cache *chosen_from; /* one of those two */
    paged_cache indexer;
    hipkv_tensor gate_bias, key_rings, gate_rings; /* for kpool */
    hipkv_tensor sinks, seq_lens, sampled, next_tokens;
    hipkv_launch launch;
    /* For DeepSeek-V4. */
    demo_compressor row_compressor, key_compressor;
    hipkv_block_table ring_table;
    hipkv_tensor cos_sin;
    hipkv_norm query_norm;
} demo_layer;

/* The rows of a token's activations. */
enum { TOKEN_KEY, FIRST_QUERY_HEAD };

typedef struct indexer_pass {
    hipkv_tensor activations; /* [rows, parts, 128]: see probes/model.h */
    hipkv_tensor slots;       /* [rows], in the indexer's cache */
    hipkv_indexer_keys keys;
    hipkv_select_args select;
} indexer_pass;

/* The buffers for some tokens' way through the layer: all prompts, or one decode step. */
typedef struct demo_pass {
    hipkv_tensor requests, positions, slots; /* [rows] */
    hipkv_tensor activations;                /* [rows, FIRST_QUERY_HEAD + heads, width] */
    hipkv_tensor choices;                    /* [rows, width]: rows of the sequence, or -1 */
    indexer_pass indexer;
    hipkv_keys chosen, window;
    hipkv_sparse_mla_args attention;
    const char *kernel;
    bool is_decode;
    /* For DeepSeek-V4. */
    hipkv_tensor projections; /* [rows, HK_PROJECTIONS] */
    hipkv_tensor completed;   /* [rows]: the compressed row to write, or -1 */
    hipkv_tensor state_slots; /* [rows] */
    hipkv_rotation rotation;
} demo_pass;

/* layer.c. Each run_ function only queues work, on the layer's stream. */

/* Prints the library's error and exits, unless the call succeeded. */
void must_succeed(hipkv_status status);
/* Pages of `page_size` rows, which each stand for `compression` tokens, for the whole job. */
void deal_shuffled_pages(paged_cache *paged, const demo_job *job, int page_size, int compression);
/* Gives the cache memory that is full of NaN, so that reading an unwritten row shows. */
void allocate_pages(paged_cache *paged);
void make_layer(demo_layer *layer, const demo_job *job);
void make_pass(demo_pass *pass, demo_layer *layer, int64_t rows);
/* Request r has the rows query_indptr[r] up to query_indptr[r + 1]. */
void run_prefill(const demo_layer *layer, const demo_pass *pass, hipkv_tensor query_indptr);
void run_advance(const demo_layer *layer, const demo_pass *pass);
void run_decode_step(const demo_layer *layer, const demo_pass *pass);
/* Maps one index of each row through its request's table. */
void run_index_to_slot(const demo_layer *layer, const demo_pass *pass,
                       const hipkv_block_table *table, hipkv_tensor indices, hipkv_tensor slots);
/* The write of the tokens' keys. For DeepSeek-V4 it also prepares their queries, in place. */
hipkv_mla_set_args write_args(const demo_layer *layer, const demo_pass *pass,
                              const hipkv_cache *cache);
hipkv_tensor queries_of(hipkv_tensor activations);

/* indexer.c */

void make_indexer(demo_layer *layer);
/* The first `width` elements of one part of each token's activations. */
hipkv_tensor indexer_part(const indexer_pass *own, int part, int64_t width);
/* After the pass's choices and `chosen`. */
void make_indexer_pass(demo_pass *pass, const demo_layer *layer);
/* Writes the pass's indexer keys, unless a compressor has. Then fills its choices, and the slots
 * and lengths of `chosen`. */
void run_indexer(const demo_layer *layer, const demo_pass *pass);

/* compressor.c: the compressors of DeepSeek-V4 and V4.1, of attention's rows and the indexer's
 * keys. */

void make_compressors(demo_layer *layer);
hipkv_rotation rotation_at(const demo_layer *layer, hipkv_tensor positions);
hipkv_compress_args compress_args(const demo_compressor *compressor, const demo_pass *pass,
                                  const hipkv_cache *cache, hipkv_tensor slots);
void run_compressors(const demo_layer *layer, const demo_pass *pass);

/* model.c: what the rest of a model would compute. */

/* Fills those that the pass has of its activations, the indexer's, `projections` and `completed`.
 */
void run_model(const demo_layer *layer, const demo_pass *pass);

/* check.c: adds the error of a row of a pass that has run, given which token it should be. */
void check_row(const demo_layer *layer, const demo_pass *pass, int64_t row, int request,
               int position, attention_error *error);

/* Whether the row's choices hold the planted token. */
bool has_planted_token(const demo_layer *layer, const demo_pass *pass, int64_t row);

/* soak.c: whether all of job->replays steps gave the right bits. Adds the error of sampled rows. */
bool soak(const demo_layer *layer, const demo_pass *prompts, hipkv_tensor indptr,
          const demo_pass *step, attention_error *error);

#endif
