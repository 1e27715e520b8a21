    // The reductions take turns in one array, so local memory does not grow with their number.
    LOCAL u64 lanes[MAX_LANES];
    for (u32 reduction = 0; reduction < REDUCTIONS; reduction++) {
        lanes[LANE] = partial[reduction];
        for (u32 width = LANES / 2; width > 0; width /= 2) {
            BARRIER();
            if (LANE < width) lanes[LANE] = merge(reduction, lanes[LANE], lanes[LANE + width]);
        }
        if (LANE == 0) ((GLOBAL u64*)out)[GROUP * REDUCTIONS + reduction] = lanes[0];
        BARRIER();
    }
