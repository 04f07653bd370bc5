package amqp

import (
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/ferrymq/ferry/messaging"
)

func TestStoredNames(t *testing.T) {
	long := strings.Repeat("q", 255)
	for got, want := range map[string]string{
		deadQueue(long):                          "ferry.dead." + long[:211] + "~db6dd231025487e7f400902bdcdf5e16",
		fromExchange("q", "shop"):                "ferry.from-8d9001d32c6a703d95921a77115050f3.q",
		presenceKey(messaging.RoleProducer, "a"): "ferry.producer.a",
		presenceKey(messaging.RoleConsumer, "a"): "ferry.consumer.a",
		rebindKey("x"):                           "ferry.rebind.x",
		bindingKey("a.b/+/#"):                    "a/b.*.#",
	} {
		if got != want {
			t.Errorf("got %q; want %q", got, want)
		}
	}
}

func TestOwnNamesFitAndDiffer(t *testing.T) {
	subjects := map[string]string{}
	add := func(subject string) string {
		name := deadQueue(subject)
		if other, taken := subjects[name]; taken && other != subject || len(name) > maxShortString || !utf8.ValidString(name) {
			t.Fatalf("the name %q, of %q, is too long, broken, or also that of %q", name, subject, other)
		}
		subjects[name] = subject
		return name
	}
	for _, letter := range []string{"q", "é", "世"} {
		for n := 1; n*len(letter) <= maxShortString; n++ {
			add(strings.TrimPrefix(add(strings.Repeat(letter, n)), "ferry.dead.")) // a queue named like a shortened name
		}
	}
}
