// The decoder's ops by their definitions, from dense differentiable ops in the arguments' dtype.
#pragma once

#include "offgrid/ops/neighborhood_attention.h"
#include "offgrid/ops/selected_attention.h"
#include "offgrid/ops/transformer.h"

#include "support/testing.h"

namespace offgrid::test::plain {

// The output and lse. `listed`, if defined, is bool and broadcasts to [B, H, Lq, Lk]. `kept`
// multiplies the weights, as dropout does.
Tensors exact(const Tensor& query, const Tensor& key, const Tensor& value,
              const ops::AttentionOptions& options, const Tensor& listed = {},
              const Tensor& kept = {});

Tensors selected(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& lists,
                 const ops::SelectedOptions& options);

Tensor nsa_lists(const Tensor& query, const Tensor& key, const ops::NsaOptions& options);
Tensor moba_lists(const Tensor& query, const Tensor& key, const ops::MobaOptions& options);

// `in` is the query, key, value and three gates.
Tensor nsa(const Tensors& in, const Tensor& lists, const ops::NsaOptions& options);

Tensors neighborhood(const Tensor& query, const Tensor& key, const Tensor& value,
                     const ops::NeighborhoodOptions& options);

Tensor rotary(const Tensor& x, const Tensor& position_ids, const ops::RotaryOptions& options);

}  // namespace offgrid::test::plain
