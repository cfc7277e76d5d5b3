#ifndef MESHPLAN_TESTS_SERVER_TSAN_H_
#define MESHPLAN_TESTS_SERVER_TSAN_H_

// Comes before every file of the `tsan` preset. Under ThreadSanitizer, the headers of Abseil and
// Protobuf would lay out their classes otherwise than the installed libraries do.

#include "absl/base/config.h"

#undef ABSL_HAVE_THREAD_SANITIZER

#endif  // MESHPLAN_TESTS_SERVER_TSAN_H_
