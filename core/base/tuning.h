// The numbers that trade the search's time against the quality of its plans, each with its reason.
// None bears on whether a plan is right or fits, since every plan is replayed. docs/search.md
// describes the steps that they belong to.

#ifndef MESHPLAN_CORE_BASE_TUNING_H_
#define MESHPLAN_CORE_BASE_TUNING_H_

#include <cstddef>
#include <cstdint>

namespace meshplan {

struct SearchTuning {
  // A difference in time or memory below this share is within the predictions' rounding, so it is
  // worth no more search.
  double significant_share = 1e-3;

  // Which arrangements exist.
  int max_meshes = 64;           // Several times the deepest published pipeline.
  int max_interleave = 8;        // Beyond it the bubble is all but gone, and sends still grow.
  int max_micro_batches = 4096;  // More only add launches.

  // Fewer nodes are considered if, with this much above their kernels' time, they could win.
  double least_overhead = 1.03;
  int max_unfit_divisions = 32;  // If these do not fit, still fewer nodes will not.
  // Of plans that are this close, the one with the fewest stages is taken: the predictions are
  // not as exact, and each stage is more that can go wrong.
  double equal_time_share = 0.012;

  // Which of them are searched. A search takes about as long as thousands of rough estimates.
  int max_promising = 8;          // Besides the plain ones. It keeps a request to about a second.
  int max_per_mesh = 3;           // Of those, so that variations of one mesh leave room for others.
  int max_with_unequal_rows = 6;  // Besides all those.
  // A rough time may be too high by these factors beside another. A plain arrangement gets more,
  // since it is the safest choice for a model that is no stack of layers.
  double rough_time_error = 1.05, plain_rough_time_error = 1.5;
  double rough_memory_error = 2;     // The same for memory, which depends on the model's details.
  double survey_memory_error = 1.2;  // A size that lacks less may still fit, with free regions.
  // A search finds ways around traffic that the formula does not know, so a survey counts only this
  // share of a rough time's excess over the kernels.
  double survey_overhead_share = 0.75;
  // While nothing has fitted, more are tried, each with this share of the rough memory before it.
  // So a few more searches cover the whole error.
  double retry_memory_share = 0.8;
  // A searched arrangement that is this much slower than the best says little about the rough
  // time that a winner may have.
  double comparable_slowdown = 1.25;
  double much_slower = 1.3;  // Than its rough time, a winner seldom is.
  // Time seldom falls by more than this share of the share by which memory grows.
  double time_per_memory = 0.25;
  // For another stack: so many by rough time, and if none fits, so many by rough memory. Each
  // takes a replay for every layout of the stack.
  int max_fast_targets = 12, max_small_targets = 6;

  // A loss in chunks. Logits that are narrower than a transformer's MLP, or fewer than this, are
  // not worth the launches.
  int64_t min_classes_per_feature = 4, min_chunked_logits = 1 << 20;
  // From chunks that keep the largest GPU busy to ones that fit the smallest.
  int64_t chunk_rows[3] = {2048, 512, 128};
  int64_t max_chunks = 1024;  // A device with more rows than that takes larger chunks.
  // An MLP that can be tiled can no longer split its weights' work. So it must be too large for
  // that to help: with one row of the batch, it has this share of all devices' memory.
  double tiled_mlp_share = 0.15;

  // The room for tokens between two devices, over an even share. Routers that are balanced by a
  // loss stay near it, and what exceeds it is computed twice.
  double expert_room = 1.1;

  // A ring is written out step by step. With fewer queries a step is too short to hide a transfer.
  int max_ring_devices = 16;
  int64_t min_ring_queries = 4096;
  // From this length, a faster kernel gains far more than the wait to learn that a mask is plain.
  int64_t min_checked_mask_length = 16384;
  // Below this, agreeing on a scale takes longer than the bytes that a gather in float8 saves.
  int64_t min_fp8_gather_elements = 1 << 22;

  // A smaller matrix spares the device too little for the wait that its copy costs.
  int64_t min_host_elements = 1 << 20;

  // Overlap, which is tried on the winner for as long as it gains. More slices hide more, and each
  // adds launches and a sum of the weights' gradients.
  int slice_counts[2] = {2, 4}, prefetch_depths[2] = {2, 4};
  int max_polished_rivals = 2;  // Of the arrangements that could take the winner's place.

  // The smallest budget that fits.
  int max_descents = 32;  // Each gains about 2%, so these can halve the peak.
  // A number of micro-batches is passed over if another needs only this share of its rough memory.
  double smaller_share = 0.95;
  // The solver's estimates of a peak can be off by this much, so solutions in these multiples of
  // its least memory are replayed too.
  double smallest_factors[2] = {1.03, 1.2};
  size_t max_shrunk = 2;  // Of the arrangements, the smallest get those, and free regions.

  // Fitting a budget. Every trial costs a replay, and most settle in two or three.
  int max_trials = 6, max_pipeline_trials = 4;
  double max_estimated_per_byte = 2.5;  // A joined layer keeps one input where the solver sees two.
  // With this share of the step in traffic that could overlap and does not, a replay with whole
  // layers as FSDP2's units is worth its time.
  double much_exposed_traffic = 0.03;
  // Whole searches until the allocator's reserved bytes fit too. The holes of similar plans vary,
  // so each miss makes the next step down longer by a share.
  int max_device_searches = 6;
  double device_step_share = 0.005;
  double much_unused_memory = 0.1;  // If the last leaves so much, one more searches in between.

  // The solver.
  int max_price_rounds = 24;     // By then the tolerance is above 1.
  int max_combined_rounds = 16;  // Before each of those, with only the choices that are known.
  // The share of the bound that may be left, which grows by a factor in each round. One price
  // settles in a few rounds. Several creep for dozens, which barely change the solution.
  double price_tolerance = 2e-4, price_tolerance_growth = 1.5;
  // The subgradient steps of a round see only known solutions, so they are cheap. Their length
  // falls from one that crosses orders of magnitude to the precision of a float.
  int price_steps = 400;
  size_t max_outcomes = 32;  // Of those solutions. It takes about one for each price.
  double first_price_step = 2, last_price_step = 1e-6;
  // Times the fair price: so high that memory decides, and so low that floats still tell times
  // apart.
  double high_price = 1e4;
  size_t max_smallest_moments = 8;  // Each costs a solution of the whole problem.
  // Partial solutions that the combiner keeps at a stage, to which its time is proportional. A
  // pipeline runs it for every mesh, and a narrow one only tells whether anything fits.
  int combiner_width = 128, pipeline_combiner_width = 64, narrow_combiner_width = 32;
  // A solution that is this share above its bound is worth more work on it, or on the bound.
  double settled_gap = 5e-3;
  // The combiner then runs again on the choices that are within these shares of the gap.
  double narrowed_gap_shares[3] = {0.03, 0.2, 0.6};
  // Enough to fix the variants of a pipeline's mesh. Those that save memory are bounded best at no
  // price, and those that overflow at a high one.
  int max_branches = 300;
  double branch_price_factors[3] = {0, 3, 100};
  // A plan may take this share longer for having fewer kinds of layers. Those are quicker to replay
  // and to compile, and easier to read.
  double uniformity_share = 5e-4;
  // A proof of optimality grows exponentially, so only small problems get one. The bits are the
  // logarithm of the number of solutions.
  double max_proof_bits = 120;
  int max_proof_choices = 200'000, proof_combiner_width = 4096;

  // Regions. They save memory for less time than keep modes do, so they also start from the
  // shardings that the solver would take in these multiples of the budget.
  double region_seed_factors[5] = {1.1, 1.3, 2, 4, 1e9};
  double update_memory_error = 1.01;  // The solver's estimate of the update is nearly exact.
  double measurement_noise = 0.05;    // The share by which measured times vary between runs.
  // Made-up costs, so that of two equally fast plans that with fewer regions and segments wins.
  double border_seconds = 1e-7, cut_seconds = 2e-6;

  // Flat regions. One can span a transformer layer, and longer ones are left to Rotor.
  int max_costly_steps = 10;
  // The dynamic program's work is the product of cuts, sets of crossing buffers (fronts), moves
  // and buckets of memory. The buckets are as many as `max_extensions` allows.
  size_t max_cuts = 400, max_fronts = 12;
  size_t max_extensions = 2'500'000, min_buckets = 128, max_buckets = 2048;

  // Nested regions. Rotor's time is cubic in the stages and linear in the slots of memory.
  size_t max_rotor_stages = 128;
  int64_t rotor_slots = 500;
  // A buffer that crosses more costly steps counts as always live. An attention block's residual
  // crosses no more.
  int max_short_span = 6;
  // No plan is worth recomputing more forward passes, and each level takes Python's stack.
  double max_recomputed_passes = 4;
  int max_region_depth = 16;
};

inline constexpr SearchTuning kTuning;

}  // namespace meshplan

#endif  // MESHPLAN_CORE_BASE_TUNING_H_
