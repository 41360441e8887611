#pragma once

#include <cstdint>

namespace sim {

// Like CUDA's generator: a seed, and an offset that each random kernel moves on.
struct RandomState {
  uint64_t seed = 0, offset = 0;
};

inline RandomState random_state;

}  // namespace sim
