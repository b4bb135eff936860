#pragma once

#include <tensordict/models/data/table/rows.h>

namespace tensordict::detail {

/// A table's source, for whoever needs to know where its entries come from.
class TableData : public FiniteSource {
 public:
  virtual const TableRows& rows() const = 0;
};

}  // namespace tensordict::detail
