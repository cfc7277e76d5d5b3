// Gives the worker mimalloc's `new` and `delete`, which plan a large model about a quarter faster.
// Tensors still come from malloc, so a measured op allocates as it does in training.

#include <cstddef>
#include <new>

#include "mimalloc.h"

namespace meshplan {
namespace {

// By default it makes a GiB writable at a time, all of which would count against the memory limit.
void MapLittle() {
  mi_option_disable(mi_option_arena_eager_commit);
  mi_option_enable(mi_option_page_commit_on_demand);
}

// LibTorch allocates while it is loaded, which is before any initializer of the program runs.
[[gnu::used, gnu::section(".preinit_array")]] void (*const kMapLittle)() = MapLittle;

}  // namespace
}  // namespace meshplan

// mimalloc's own `new` is compiled as C. It aborts instead of calling the handler that reports the
// memory limit. The forms for arrays and `nothrow` call these.
void* operator new(std::size_t bytes) {
  while (true) {
    if (void* const memory = mi_malloc(bytes)) return memory;
    const std::new_handler handler = std::get_new_handler();
    if (handler == nullptr) throw std::bad_alloc();
    handler();
  }
}

void operator delete(void* memory) noexcept { mi_free(memory); }
void operator delete(void* memory, std::size_t) noexcept { mi_free(memory); }
