// The min-plus product of matrices, in which the search spends most of its time.

#ifndef MESHPLAN_CORE_SOLVER_PRIMITIVES_MIN_PLUS_H_
#define MESHPLAN_CORE_SOLVER_PRIMITIVES_MIN_PLUS_H_

namespace meshplan {

// out[i][j] = min over l of a[i][l] + b[l][j], for row-major a (m by k), b (k by n) and out.
// It uses the widest vectors that the processor has. Each entry is one rounded sum, so all
// processors give the same result.
void MinPlus(const float* a, const float* b, int m, int k, int n, float* out);

// The name of the instruction set that `MinPlus` uses here.
const char* MinPlusTarget();

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SOLVER_PRIMITIVES_MIN_PLUS_H_
