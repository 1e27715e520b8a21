-- Counts the points inside a circle, first in one fused kernel and then on unfused DataFusion.
-- Run it with: manylane --timing -f examples/disc.sql

CREATE TABLE points AS
SELECT value * 61.803398875 % 100 AS x, value * 41.421356237 % 100 AS y FROM range(10000000);

SELECT 'manylane' AS engine, count(*) AS inside FROM points
WHERE sqrt((x-25.6)^2 + (y-12.8)^2) < 15;

SET manylane.device = 'off';

SELECT 'unfused DataFusion' AS engine, count(*) AS inside FROM points
WHERE sqrt((x-25.6)^2 + (y-12.8)^2) < 15;
