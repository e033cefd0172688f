// MRA's primitives on the CPU. A thread takes one row of blocks, and visits its entries in order.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "attention/core/cpu/panel.h"
#include "attention/mra/rules.h"

namespace offgrid::attention {
namespace {

using namespace cpu;

template <class T>
class BlockRow {
 public:
  explicit BlockRow(const PrimitiveParams& p) : p_(p), own_(p.features), other_(p.features) {}

  void run(int64_t row) {
    row_ = row;
    switch (p_.primitive) {
      case Primitive::kToSparse:
        load(p_.a, row, own_);
        each_entry([&](int64_t entry, int64_t column) {
          load(p_.b, column, other_);
          square_.clear();
          square_.add_product({other_.row(), 1, kTile}, own_);
          store(square_, entry);
        });
        break;
      case Primitive::kToDense:
        own_.clear();
        each_entry([&](int64_t entry, int64_t column) {
          load(p_.a, entry, square_);
          load(p_.b, column, other_);
          own_.add_product({other_.row(), kTile, 1}, square_);
        });
        store(own_, row);
        break;
      case Primitive::kReduceSum:
        reduce_sum();
        break;
      case Primitive::kScatter:
        each_entry([&](int64_t entry, int64_t) {
          for (int j = 0; j < kTile; ++j) {
            std::copy_n(static_cast<const T*>(p_.a) + row * kTile, kTile,
                        static_cast<T*>(p_.result) + (entry * kTile + j) * kTile);
          }
        });
        break;
      case Primitive::kIndexMax:
        index_max();
        break;
    }
  }

 private:
  using A = kernel::Accumulator<T>;

  // Calls body(entry, column), both counted over all matrices.
  template <class Body>
  void each_entry(const Body& body) const {
    const Entries& entries = p_.entries;
    for (int64_t slot = entries.row_starts[row_]; slot < entries.row_starts[row_ + 1]; ++slot) {
      const int64_t entry = static_cast<uint32_t>(entries.order[slot]);
      body(entry, row_ / entries.rows * entries.columns + entries.indices[entry] % entries.columns);
    }
  }

  static void load(const void* blocks, int64_t block, Panel<A>& panel) {
    widen(static_cast<const T*>(blocks) + block * panel.size(), panel.size(), panel.row());
  }
  void store(const Panel<A>& panel, int64_t block) const {
    narrow(panel.row(), panel.size(), static_cast<T*>(p_.result) + block * panel.size());
  }

  void reduce_sum() {
    const A one = 1;
    line_.clear();
    each_entry([&](int64_t entry, int64_t) {
      load(p_.a, entry, square_);
      line_.add_product({&one, 0, 0}, square_);
    });
    store(line_, row_);
  }

  void index_max() {
    const int64_t count = p_.entries.count;
    const auto each_value = [&](const auto& body) {
      each_entry([&](int64_t entry, int64_t) {
        for (int i = 0; i < kTile; ++i) {
          body(line_.row()[i], (entry / count * kTile + i) * count + entry % count);
        }
      });
    };
    std::fill_n(line_.row(), kTile, -kernel::kInfinity<A>);
    each_value([&](A& highest, int64_t place) {
      const A value = One::load<A>(static_cast<const T*>(p_.a) + place);
      highest = kernel::ordered_key(value) > kernel::ordered_key(highest) ? value : highest;
    });
    each_value([&](A highest, int64_t place) {
      One::store(static_cast<T*>(p_.scattered) + place, highest);
    });
    store(line_, row_);
  }

  const PrimitiveParams& p_;
  int64_t row_ = 0;
  Panel<A> own_;
  Panel<A> other_;
  Panel<A> square_{kTile};
  Panel<A> line_{1};
};

}  // namespace

void run(const EntryRowsParams& params, const kernel::CpuContext& context) {
  const Entries& entries = params.entries;
  for (int64_t i = 0; i < entries.matrices * entries.count; ++i) {
    params.keys[i] = i / entries.count * entries.rows + pair_at(entries, i, context.faults).row;
  }
}

void run(const PrimitiveParams& params, const kernel::CpuContext& /*context*/) {
  kernel::visit_floating(params.arithmetic.dtype, [&](auto element) {
    kernel::cpu::balanced_for(params.entries.matrices * params.entries.rows, 1,
                              [&](int64_t begin, int64_t end) {
                                BlockRow<decltype(element)> block_row(params);
                                kernel::cpu::vectorised([&] {
                                  for (int64_t row = begin; row < end; ++row) {
                                    block_row.run(row);
                                  }
                                });
                              });
  });
}

}  // namespace offgrid::attention
