package server

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"
)

const (
	durable      = `,"durable":true`
	acknowledged = `,"durable":true,"ack":true`
)

func TestDurableSubscriptionSurvivesRestart(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	r.subscriber("kept", acknowledged).leave()
	r.subscriber("plain", "").leave()
	r.dial().produce("", 1)

	r = r.restart()
	p := r.dial()
	p.produce("", 2) // before the consumer is back
	p.emit("PRODUCER", `{"name":"p","id":"me"}`)
	p.expect("SUBSCRIBE-TO-me", `{"name":"kept","events":["p-e"],"online":false}`)
	p.sync()
	c := r.dial()
	c.subscribe("kept", acknowledged)
	c.ack(c.consume(1, 2)...)
	c.sync()

	r = r.restart()
	c = r.subscriber("kept", acknowledged)
	r.dial().produce("", 3)
	c.consume(3)
}

func TestUnacknowledgedSubscriptionKeepsWhatWasInFlight(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	c, p := r.subscriber("c", durable), r.dial()
	p.produce("", 1)
	c.consume(1)
	r.awaitEmpty() // its pong was the receipt

	c.mute.Store(true)
	p.produce("", 2)
	c.consume(2)
	must(t, c.ws.CloseNow())
	eventually(t, "the hand-back", func() bool { return r.queued().Ready == 1 })
	c = r.dial()
	c.subscribe("c", durable)
	if id := c.consume(2)[0]; id != "" {
		t.Errorf("a delivery that needs no ACK has msgId %q", id)
	}
}

func TestEveryNameOnASocketGoesOffline(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	w := r.subscriber("first", durable)
	w.subscribe("second", durable)
	w.leave()
	r.dial().produce("", 1)
	for _, name := range []string{"second", "first"} {
		c := r.dial()
		c.subscribe(name, durable)
		c.consume(1)
	}
}

func TestBacklogComesBeforeLiveMessages(t *testing.T) {
	t.Parallel()
	for name, fields := range map[string][2]string{"durable": {durable, ""}, "guaranteed": {"", `,"guaranteed":true`}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := start(t, Config{})
			r.subscriber("c", fields[0]).leave()
			p, c := r.dial(), r.dial()
			p.produce(fields[1], 1, 2)
			c.emit("CONSUMER", `{"name":"c"}`)
			c.sync()
			p.produce("", 3)
			c.sync()
			c.subscribe("c", fields[0])
			c.consume(1, 2, 3)
		})
	}
}

func TestGuaranteedAndPlainMessagesKeepTheirOrder(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	c, p := r.subscriber("c", ""), r.dial()
	for n := range 200 {
		p.emit("PRODUCE", `{"from":"p","event":"e","message":%d,"guaranteed":%t}`, n, n%50 == 49)
	}
	for n := range 200 {
		c.consume(n)
	}
	r.awaitEmpty()
	c.leave()
	p.produce("", 200)
	p.produce(`,"delivery":"guaranteed"`, 201)

	c = r.restart().dial()
	c.subscribe("c", "")
	c.consume(201)
}

func TestPlainSubscriptionResumesWithItsName(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	r.subscriber("c", "").leave()
	p, c := r.dial(), r.dial()
	p.produce("", 1)
	c.emit("CONSUMER", `{"name":"c"}`)
	c.sync()
	p.produce("", 2)
	c.consume(2)
}

func TestRepeatedSubscribeSendsNothingAgain(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	c, p := r.subscriber("c", acknowledged), r.dial()
	p.produce("", 1)
	ids := c.consume(1)
	c.subscribe("c", acknowledged)
	c.sync()
	p.produce("", 2)
	c.consume(2)

	other := r.dial()
	other.emit("ACK", `{"msg_id":%q}`, ids[0])
	other.expect("ACK_FAIL", `{"code":403}`)
	other.emit("ACK", `{}`)
	other.expect("ACK_FAIL", `{"code":400}`)
	c.ack(ids...)
}

func TestAttemptsAndDeadLettersSurviveRestart(t *testing.T) {
	t.Parallel()
	r := start(t, withAdmin)
	c := r.subscriber("c", acknowledged+`,"ack_timeout":"1ms","retry":{"delay":"1s","max_attempts":1000}`)
	r.dial().produce("", 1)
	id := c.consume(1)[0]
	eventually(t, "a retry", func() bool { return r.queued().Retried > 0 })

	r = r.restart()
	c = r.dial()
	c.subscribe("c", acknowledged+`,"options":{"ackTimeout":0.001,"retry":{"maxAttempts":2}}`)
	attempt := c.expect("CONSUME-p-e", `{"msgId":%q}`, id)["delivery_attempt"].(float64)
	if attempt < 2 {
		t.Fatalf("attempt %v after a retry", attempt)
	}
	r.awaitDeadLetters(1)

	r = r.restart()
	check(t, r.command(`{"command":"dlq_list"}`), `{"entries":[{"id":%q,"event":"p-e","consumer":"c","reason":"ack timeout after %v attempt(s)"}]}`, id, attempt)
	c = r.subscriber("c", acknowledged)
	r.dial().produce("", 2)
	c.consume(2)
	check(t, r.signed(adminToken, "AUTH_MANAGEMENT_COMMAND", `{"command":"dlq_replay","realm":"other","msg_id":%q}`, id), `{"code":404}`)
	r.command(`{"command":"dlq_replay","msg_id":%q}`, id)
	c.expect("CONSUME-p-e", `{"message":1,"delivery_attempt":1}`)
	c.sync() // and 2 does not come again
}

func TestLateAckCancelsTheRetry(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	c := r.subscriber("c", acknowledged+`,"ack_timeout":"1ms","retry":{"delay":"2s"}`)
	r.dial().emit("PRODUCE", `{"from":"p","event":"e","message":1}`) // waiting for the disk would use up the delay
	ids := c.consume(1)
	eventually(t, "the timeout", func() bool { return r.queued().Retried == 1 })
	c.ack(ids...)
	r.awaitEmpty()
	c.sync()
}

func TestMessageThatExpiresInFlightIsADeadLetter(t *testing.T) {
	t.Parallel()
	r := start(t, withAdmin)
	c := r.subscriber("c", acknowledged+`,"ack_timeout":"1ms","retry":{"delay":"2h"}`)
	r.dial().produce(`,"ttl":"1h"`, 1)
	c.consume(1)
	r.awaitDeadLetters(1)
	check(t, r.command(`{"command":"dlq_list"}`), `{"entries":[{"reason":"ack timeout after 1 attempt(s), and its ttl ends before the next"}]}`)
}

func TestZeroTTLReachesOnlyThoseOnline(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	r.subscriber("away", durable).leave()
	here, p := r.subscriber("here", durable), r.dial()
	p.produce(`,"ttl":0`, 1)
	p.produce(`,"ttl":-1`, 2)
	here.consume(1, 2)
	back := r.dial()
	back.subscribe("away", durable)
	back.consume(2)
}

func TestRetryDelay(t *testing.T) {
	t.Parallel()
	doubling := terms{delay: time.Second, exponential: true}
	for attempt, want := range map[int]time.Duration{1: time.Second, 3: 4 * time.Second, 13: time.Hour, 5000: time.Hour} {
		if got := doubling.retryDelay(attempt); got != want {
			t.Errorf("attempt %d waits %v, want %v", attempt, got, want)
		}
	}
}

func TestGroupSharesOneBacklog(t *testing.T) {
	t.Parallel()
	const member = acknowledged + `,"group":"g"`
	r := start(t, Config{})
	a, p := r.subscriber("a", member), r.dial()
	p.produce("", 1, 2)
	a.consume(1, 2)
	b := r.subscriber("b", member)
	must(t, a.ws.CloseNow())
	b.ack(b.consume(1, 2)...)
	b.leave()

	r = r.restart()
	r.dial().produce("", 3, 4)
	newcomer := r.dial()
	newcomer.subscribe("c", member)
	newcomer.consume(3, 4)
}

func TestGroupSpansKeys(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	exact, pattern := r.subscriber("a", `,"group":"g"`), r.subscriber("b", `,"group":"g","mode":"topic","event":"#"`)
	p := r.dial()
	p.produce("", 1, 2, 3, 4)
	var got []float64
	for range 2 {
		got = append(got, exact.expect("CONSUME-p-e", `{}`)["message"].(float64), pattern.expect("CONSUME-p-#", `{}`)["message"].(float64))
	}
	if slices.Sort(got); !slices.Equal(got, []float64{1, 2, 3, 4}) {
		t.Errorf("the group got %v", got)
	}
	pattern.leave()
	p.produce("", 5, 6)
	exact.consume(5, 6)
}

func TestUnsubscribeEndsADurableSubscription(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	c, p := r.subscriber("c", acknowledged), r.dial()
	p.produce("", 1)
	c.consume(1)
	c.emit("UNSUBSCRIBE", `"P-E"`)
	c.sync()
	p.produce("", 2)
	if q := r.queued(); q.Queues != 0 {
		t.Errorf("%d queues are left", q.Queues)
	}
	r = r.restart()
	r.dial().produce("", 3)
	c = r.subscriber("c", acknowledged)
	r.dial().produce("", 4)
	c.consume(4)
}

func TestUnsubscribeKeepsDeadLetters(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	c := r.subscriber("c", acknowledged+`,"ack_timeout":"1ms","retry":{"max_attempts":1}`)
	r.dial().produce("", 1)
	c.consume(1)
	r.awaitDeadLetters(1)
	c.emit("UNSUBSCRIBE", `"p-e"`)
	c.sync()
	r.findRealm(defaultRealm).registry.sweep(time.Now().Add(1000 * time.Hour))
	if q := r.queued(); q.DeadLetters != 1 {
		t.Errorf("%d dead letters are left", q.DeadLetters)
	}
}

func TestLongAbsenceLosesOnlyPlainSubscriptions(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	for name, fields := range map[string]string{"kept": durable, "member": durable + `,"group":"g"`, "plain": "", "acks": `,"ack":true`} {
		r.subscriber(name, fields).leave()
	}
	online, p := r.subscriber("online", ""), r.dial()
	r.findRealm(defaultRealm).registry.sweep(time.Now().Add(1000 * time.Hour))
	check(t, parseJSON(string(encode(r.stats()))), `{"realms":{"default":{"consumers":{"total":2,"online":1},"subscriptions":3,"queues":2}}}`)
	p.produce("", 1)
	online.consume(1)
	for name, fields := range map[string]string{"kept": durable, "member": durable + `,"group":"g"`} {
		c := r.dial()
		c.subscribe(name, fields)
		c.consume(1)
	}
}

func TestKeysDoNotCollide(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	c, p := r.subscriber("c", `,"producer":"a-b","event":"c"`), r.dial()
	c.subscribe("c", `,"producer":"TYO-MQ-ALL","event":"+"`) // not a topic, so no wildcard
	c.sync()
	p.produce(`,"from":"a","event":"b-c"`, 1)
	p.produce(`,"from":"A-B","event":"c"`, 2)
	p.produce(`,"from":"a-b","event":"C"`, 3)
	c.expect("CONSUME-a-b-c", `{"message":3}`)
}

func TestSubscribeCannotBorrowALiveName(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	owner, other := r.subscriber("c", ""), r.dial()
	other.emit("SUBSCRIBE", `{"producer":"p","event":"e","consumer":"c","group":"elsewhere"}`)
	other.expect("ERROR", `{"code":-3}`)
	r.dial().produce("", 1)
	owner.consume(1)
}

func TestChunks(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	c, p := r.subscriber("c", ""), r.dial()
	filler := strings.Repeat("x", 300_000)
	p.emit("PRODUCE_CHUNK", `{"transferId":"t","index":1,"total":2,"data":"\ude00end\",\"from\":\"p\"}"}`)
	p.emit("PRODUCE_CHUNK", `{"transferId":"t","index":0,"total":2,"data":"{\"event\":\"e\",\"message\":\"%s\ud83d"}`, filler)
	var whole string
	for i := range 2 {
		whole += c.expect("CONSUME_CHUNK", `{"event":"CONSUME-p-e","index":%d,"total":2}`, i)["data"].(string)
	}
	check(t, parseJSON(whole), `{"event":"e","from":"p","message":"%s😀end"}`, filler)
}

func TestMessagesPassUnchanged(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	c, p := r.subscriber("c", ""), r.dial()
	const message = `{"z":9007199254740993,"a":"<\u00e9>"}`
	p.emit("PRODUCE", `%q`, `{"from":"p","event":"e","message":`+message+`,"enc":{"k":1},"to":0}`)
	if got, want := c.next(), `42["CONSUME-p-e",{"event":"e","message":`+message+`,"from":"p","enc":{"k":1}}]`; got != want {
		t.Errorf("got %s\nwant %s", got, want)
	}
}

func TestAttachmentsAreStored(t *testing.T) {
	t.Parallel()
	r := start(t, Config{})
	r.subscriber("c", durable).leave()
	p := r.dial()
	p.write(`452-["PRODUCE",{"from":"p","event":"e","message":[{"_placeholder":true,"num":1},{"a":{"_placeholder":true,"num":0}},"AAAA"]}]`)
	p.attach("\x00zero")
	p.attach("")
	p.sync()
	c := r.restart().dial()
	c.subscribe("c", durable)
	c.expect("CONSUME-p-e", `{"message":[{"_placeholder":true,"num":0},{"a":{"_placeholder":true,"num":1}},"AAAA"]}`)
	if got := []string{c.next(), c.next()}; !slices.Equal(got, []string{"b", "b\x00zero"}) {
		t.Errorf("the attachments are %q", got)
	}
}

func TestShutdownWaitsForAcknowledgements(t *testing.T) {
	t.Parallel()
	r := start(t, Config{DrainTimeout: patience})
	c, p := r.subscriber("c", acknowledged), r.dial()
	p.produce("", 1)
	ids := c.consume(1)
	p.mute.Store(true)
	stopped := make(chan error, 1)
	go func() { stopped <- r.Shutdown(context.Background()) }()
	eventually(t, "the end of deliveries", func() bool { return r.queued().Consumers == 0 })
	for _, path := range []string{"/health", "/socket.io/?EIO=4&transport=polling"} {
		if status, _, _ := r.request("GET", path, ""); status != 503 {
			t.Errorf("%s is %d while draining", path, status)
		}
	}
	p.produce("", 2) // sent before the producer heard of the drain
	p.write("3")
	c.ack(ids...)
	if got := c.rest(); !slices.Equal(got, []string{"1"}) {
		t.Errorf("the farewell is %q; a client reconnects only after a plain close", got)
	}
	must(t, receive(t, stopped))

	c = start(t, r.cfg).dial()
	c.subscribe("c", acknowledged)
	c.expect("CONSUME-p-e", `{"message":2,"delivery_attempt":1}`)
}

func TestShutdownGivesUpOnASilentClient(t *testing.T) {
	t.Parallel()
	r := start(t, Config{DrainTimeout: time.Millisecond})
	c := r.subscriber("c", acknowledged)
	r.dial().produce("", 1)
	c.consume(1)
	must(t, r.Shutdown(t.Context()))
	c = start(t, r.cfg).dial()
	c.subscribe("c", acknowledged)
	c.expect("CONSUME-p-e", `{"message":1,"delivery_attempt":1}`)
}
