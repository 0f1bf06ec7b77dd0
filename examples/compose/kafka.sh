#!/bin/bash
# One Kafka node with SCRAM logins and the authorizer on. The image's own launcher is not used, since the
# administrator's login has to be written when the storage is formatted.
set -euo pipefail
umask 077

if [[ ! $ADMIN_PASSWORD =~ ^[A-Za-z0-9_-]{16,}$ ]]; then
    echo "KAFKA_PASSWORD must be 16 or more letters, digits, dashes and underscores" >&2
    exit 1
fi

jaas_options="required username=\"admin\" password=\"$ADMIN_PASSWORD\""
properties_file=/var/lib/kafka/data/server.properties
cat > "$properties_file" <<END
process.roles=broker,controller
node.id=0
log.dirs=/var/lib/kafka/data/log
controller.quorum.voters=0@$CONTROLLER_ADDRESS
listeners=CLIENT://$CLIENT_ADDRESS,CONTROLLER://$CONTROLLER_ADDRESS
listener.security.protocol.map=CLIENT:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT
inter.broker.listener.name=CLIENT
controller.listener.names=CONTROLLER

sasl.enabled.mechanisms=SCRAM-SHA-256
sasl.mechanism.inter.broker.protocol=SCRAM-SHA-256
sasl.mechanism.controller.protocol=PLAIN
listener.name.client.scram-sha-256.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule $jaas_options;
listener.name.controller.sasl.enabled.mechanisms=PLAIN
listener.name.controller.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule $jaas_options user_admin="$ADMIN_PASSWORD";
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:admin
auto.create.topics.enable=false

# Without replication, a record survives a power failure only if it has been flushed to disk.
log.flush.interval.messages=1
offsets.topic.num.partitions=1
offsets.topic.replication.factor=1
transaction.state.log.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.abort.timed.out.transaction.cleanup.interval.ms=1000
group.initial.rebalance.delay.ms=0

# Snapshot often: Kafka can lose all SCRAM credentials if it replays a metadata log that contains a credential
# removal without starting from a snapshot.
metadata.log.max.record.bytes.between.snapshots=4096
END

if [[ ! -f /var/lib/kafka/data/log/meta.properties ]]; then
    /opt/kafka/bin/kafka-storage.sh format --config "$properties_file" \
        --cluster-id "$(/opt/kafka/bin/kafka-storage.sh random-uuid)" \
        --add-scram "SCRAM-SHA-256=[name=admin,password=$ADMIN_PASSWORD]" > /dev/null
fi
exec /opt/kafka/bin/kafka-server-start.sh "$properties_file"
