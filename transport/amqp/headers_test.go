package amqp_test

import (
	"maps"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/amqp"
)

func everyType() amqp.Table {
	return amqp.Table{
		"nil": nil, "bool": true, "int8": int8(-8), "uint8": uint8(8), "int16": int16(-16), "uint16": uint16(16),
		"int32": int32(-32), "uint32": uint32(32), "int64": int64(1) << 40, "float32": float32(0.5), "float64": 0.25,
		"decimal": amqp091.Decimal{Scale: 2, Value: 314}, "time": time.Unix(1700000000, 0), "bytes": []byte{0, 255},
		"string": "text", "array": []any{"a", int32(1)}, "table": amqp.Table{"inner": []byte("x")},
	}
}

func TestPropertiesAndTypedHeadersSurviveEveryTrip(t *testing.T) {
	v := newVhost(t)
	sent := amqp091.Publishing{
		Headers: everyType(), ContentType: "text/plain", ContentEncoding: "identity", DeliveryMode: amqp091.Persistent,
		Priority: 3, CorrelationId: "corr", ReplyTo: "answers", Expiration: "600000", MessageId: "id",
		Timestamp: time.Unix(1600000000, 0), Type: "kind", UserId: "guest", AppId: "app", Body: []byte("a"),
	}
	want := message{
		Queue: "in", Body: []byte("a"), Headers: map[string]string{"string": "text"}, ID: "id", TTL: 10 * time.Minute,
		ContentType: "text/plain", CorrelationID: "corr", ReplyTo: "answers", ContentEncoding: "identity", Type: "kind",
		AppID: "app", UserID: "guest", Timestamp: sent.Timestamp, Priority: 3, Native: everyType(),
	}
	c := connect(t, v.URL())
	c.declare("out")
	tp := c.tap(subConfig{Queue: "in", Retry: soon})
	publishRaw(t, rawChannel(t, v.URL()), "", "in", sent)

	first := receive(t, tp.deliveries)
	equal(t, "the delivery", first.Message, want)
	again := first.Message
	again.Queue, again.Headers["string"] = "out", "edited"
	c.publish(again)
	first.Native.(amqp.Table)["table"].(amqp.Table)["inner"].([]byte)[0] = '!' // the handler's own copy
	check(t, first.Settle(messaging.Requeue, nil))
	equal(t, "the retry", tp.next("a", messaging.Drop).Message, want)

	c.awaitDeadLetters("in", 1)
	_, err := c.Admin().Replay(t.Context(), "in")
	check(t, err)
	want.TTL = 0
	equal(t, "the replay", tp.next("a", messaging.Ack).Message, want)

	d := getRaw(t, v, "out")
	delete(d.Headers, "ferry-expires")
	sent.Headers["string"] = "edited"
	equal(t, "what another client receives", amqp091.Publishing{
		Headers: withoutCounts(d.Headers), ContentType: d.ContentType, ContentEncoding: d.ContentEncoding, DeliveryMode: d.DeliveryMode,
		Priority: d.Priority, CorrelationId: d.CorrelationId, ReplyTo: d.ReplyTo, Expiration: d.Expiration, MessageId: d.MessageId,
		Timestamp: d.Timestamp, Type: d.Type, UserId: d.UserId, AppId: d.AppId, Body: d.Body,
	}, sent)
}

// withoutCounts removes the headers that a quorum queue adds.
func withoutCounts(headers amqp.Table) amqp.Table {
	maps.DeleteFunc(headers, func(name string, _ any) bool { return name == "x-delivery-count" || name == "x-acquired-count" })
	return headers
}

func TestNativeTakesPlainGoValues(t *testing.T) {
	v := newVhost(t)
	c := connect(t, v.URL())
	c.declare("q")
	c.publish(message{Queue: "q", Native: map[string]any{"int": 1 << 30, "list": []string{"a"}, "map": map[string]uint64{"n": 1 << 40}}})
	equal(t, "the headers", withoutCounts(getRaw(t, v, "q").Headers),
		amqp.Table{"int": int64(1 << 30), "list": []any{"a"}, "map": amqp.Table{"n": int64(1 << 40)}})

	cycle := amqp.Table{}
	cycle["self"] = cycle
	for cause, native := range map[string]any{
		"not a map":  "text",
		"chan int":   amqp.Table{"a": make(chan int)},
		"uint64":     amqp.Table{"a": uint64(math.MaxUint64)},
		"NaN":        amqp.Table{"a": math.NaN()},
		"reserved":   amqp.Table{"CC": "elsewhere"},
		"255 bytes":  amqp.Table{strings.Repeat("n", 256): 1},
		"nested":     cycle,
		"8192":       amqp.Table{"a": make([]bool, 8193)},
		"in a frame": amqp.Table{"a": make([]byte, 200<<10)},
	} {
		refusal(t, c.pub.Publish(t.Context(), message{Queue: "q", Native: native}), messaging.ErrInvalid, cause)
	}
}

func TestUserIDSurvivesARetryAndCannotBeForged(t *testing.T) {
	v := newVhost(t)
	tp := connect(t, v.URL()).tap(subConfig{Queue: "q", Retry: soon})
	other := rawChannel(t, restrictedURL(t, v, "", ".*", ""))

	publishRaw(t, other, "", "q", amqp091.Publishing{UserId: v.Name})
	equal(t, "UserID", tp.next("", messaging.Requeue).UserID, v.Name)
	equal(t, "the retry's UserID", tp.next("", messaging.Ack).UserID, v.Name)

	publishRaw(t, other, "", "q", amqp091.Publishing{UserId: v.Name, Headers: amqp.Table{"ferry-user": "admin"}})
	equal(t, "a claimed UserID", tp.next("", messaging.Requeue).UserID, "")
	equal(t, "its retry's UserID", tp.next("", messaging.Ack).UserID, "")
}

func TestMessageThatTheBrokerDeadLetteredIsNotExpired(t *testing.T) {
	v := newVhost(t)
	declareRaw(t, rawChannel(t, v.URL()), "delay", true, amqp.Table{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "later"})
	c := connect(t, v.URL())
	tp := c.tap(subConfig{Queue: "later", Retry: soon})
	c.publish(message{Queue: "delay", Body: []byte("a"), TTL: 500 * time.Millisecond})
	tp.next("a", messaging.Requeue)
	tp.next("a", messaging.Ack)
}
