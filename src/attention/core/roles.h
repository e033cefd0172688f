// What is resident and what is streamed in each pass, for the code that moves and masks tiles.
//
//   pass      resident   streamed   a block's scores
//   forward   q          k, v       S
//   dQ        q, dout    k, v       S
//   dK, dV    k, v       q, dout    S^T
#pragma once

#include "attention/core/kernels.h"

namespace offgrid::attention {

template <class Params>
struct Roles {
  // Whether the rows of the scores are keys.
  static constexpr bool kTransposed = Params::kPass == Pass::kDkv;
  static constexpr int kResidentOperands = Params::kPass == Pass::kForward ? 1 : 2;

  static OFFGRID_SHARED_FN const Sequence& resident(const Params& params) {
    return kTransposed ? params.keys : params.queries;
  }
  static OFFGRID_SHARED_FN const Sequence& streamed(const Params& params) {
    return kTransposed ? params.queries : params.keys;
  }

  // Operands are numbered 0 and 1, in the order of the table.
  static OFFGRID_SHARED_FN const Tokens& resident_operand(const Params& params, int operand) {
    return kTransposed ? key_operand(params, operand) : query_operand(params, operand);
  }
  static OFFGRID_SHARED_FN const Tokens& streamed_operand(const Params& params, int operand) {
    return kTransposed ? query_operand(params, operand) : key_operand(params, operand);
  }
  static OFFGRID_SHARED_FN int head_dim(const Params& params, int operand) {
    return operand == 0 ? params.head_dim : params.head_dim_v;
  }

  // The query heads that meet a resident head: itself, or a key head's whole group.
  static OFFGRID_SHARED_FN int query_heads(const Params& params) {
    return kTransposed ? params.group_size() : 1;
  }

  // Of a resident and a streamed thing, the one that belongs to the queries, and to the keys.
  template <class T>
  static OFFGRID_SHARED_FN T of_query(T of_resident, T of_streamed) {
    return kTransposed ? of_streamed : of_resident;
  }
  template <class T>
  static OFFGRID_SHARED_FN T of_key(T of_resident, T of_streamed) {
    return kTransposed ? of_resident : of_streamed;
  }

  // The CausalMask, asked in terms of resident and streamed tokens.
  static OFFGRID_KERNEL_FN bool hides_all(const Params& params, TokenRange rows,
                                          TokenRange columns) {
    return params.causal_mask.hides_all(of_query(rows, columns), of_key(rows, columns));
  }
  static OFFGRID_KERNEL_FN bool hides_any(const Params& params, TokenRange rows,
                                          TokenRange columns) {
    return params.causal_mask.hides_any(of_query(rows, columns), of_key(rows, columns));
  }
  static OFFGRID_KERNEL_FN uint32_t visible_columns(const Params& params, int row,
                                                    int first_column) {
    return kTransposed ? params.causal_mask.visible_queries(row, first_column)
                       : params.causal_mask.visible_keys(row, first_column);
  }

 private:
  static OFFGRID_SHARED_FN const Tokens& key_operand(const Params& params, int operand) {
    return operand == 0 ? params.k : params.v;
  }
  static OFFGRID_SHARED_FN const Tokens& query_operand(const Params& params,
                                                       [[maybe_unused]] int operand) {
    if constexpr (Params::kPass == Pass::kForward) {
      return params.q;
    } else {
      return operand == 0 ? params.q : params.dout;
    }
  }
};

}  // namespace offgrid::attention
