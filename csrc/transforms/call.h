// What another library includes to register batching rules.
#pragma once

#include "transforms/ops/call.h"
