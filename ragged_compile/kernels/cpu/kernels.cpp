// One translation unit, so that the vector headers and the product tiles compile once.
#include "attention/backward.h"
#include "attention/forward.h"
#include "fused/rows.h"
#include "linear/linear.h"
