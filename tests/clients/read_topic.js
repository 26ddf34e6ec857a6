// Prints the first COUNT messages of TOPIC as JSON lines, with stock KafkaJS and no codec plugin.
import kafkajs from "kafkajs";

const [broker, topic, count] = process.argv.slice(2);
const kafka = new kafkajs.Kafka({ brokers: [broker], logLevel: kafkajs.logLevel.NOTHING });
const consumer = kafka.consumer({ groupId: `${topic}.kafkajs`, maxWaitTimeInMs: 100 });
const { promise, resolve, reject } = Promise.withResolvers();
let remainingCount = Number(count);

consumer.on(consumer.events.CRASH, ({ payload }) => payload.restart || reject(payload.error));
await consumer.connect();
await consumer.subscribe({ topic, fromBeginning: true });
await consumer.run({
  async eachMessage({ message }) {
    const contentType = String(message.headers["content-type"]);
    const event = JSON.parse(message.value);
    console.log(JSON.stringify({ key: String(message.key), contentType, event }));
    if (--remainingCount === 0) resolve();
  },
});
await promise;
await consumer.disconnect();
