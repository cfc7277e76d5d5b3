// Preloaded into a worker, it makes aten.celu crash, or hang if it is given an alpha of 2.

#include <ATen/core/Tensor.h>
#include <torch/library.h>
#include <unistd.h>

#include <csignal>

namespace {

at::Tensor Celu(const at::Tensor& x, const at::Scalar& alpha) {
  while (alpha.equal(2)) pause();
  raise(SIGSEGV);
  return x;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, Autograd, library) { library.impl("celu", Celu); }
