#!/bin/sh
# Follows a topic of clicks, and keeps each page's count by the minute in a PostgreSQL table. A click that is up to
# ten minutes behind updates its row. One that is later still goes to a second topic. Stop it and start it at any time.
#
#     pip install ".[kafka,postgres]"
#     KAFKA=localhost:9092 POSTGRES=postgresql://me@localhost/analytics sh examples/topic_to_postgres.sh
#
# A message is JSON such as {"ts": "2025-06-01T12:00:01Z", "page": "/"}. Give any password as PGPASSWORD.
exec floodmark run "kafka://${KAFKA:=localhost:9092}/${TOPIC:=clicks}" --follow \
    --time ts --key page --window 'tumbling(1m)' --agg 'clicks=count()' --keep '*' --on-invalid reject \
    --watermark 'bounded(5s)' --idle-after 1m --allowed-lateness 10m --emit updates \
    --to "${POSTGRES:-postgresql://localhost/postgres}?table=clicks_by_minute" \
    --late-to "kafka://$KAFKA/$TOPIC-late" \
    --out clicks-out --checkpoint clicks-saved
