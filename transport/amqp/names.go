package amqp

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"strings"
	"unicode/utf8"
)

const (
	maxShortString = 255
	maxFrameSize   = 128 << 10

	// signalExchange carries presence probes and notices. Every vhost has it,
	// and nobody can delete it.
	signalExchange = "amq.direct"
	// directReplyTo is RabbitMQ's pseudo-queue for replies.
	directReplyTo = "amq.rabbitmq.reply-to"
)

// isDirectReply reports whether queue passes for a direct reply address.
// RabbitMQ may close the socket that declares one, even passively.
func isDirectReply(queue string) bool { return strings.HasPrefix(queue, directReplyTo+".") }

func newID() string { return strings.ToLower(rand.Text()[:16]) }

// ownName names something of Ferry's that belongs to subject. Kinds have no
// dot. A name that is too long ends in a digest, and only such a name has the
// full length, so no two collide.
func ownName(kind, subject string) string {
	name := "ferry." + kind + "." + subject
	if len(name) < maxShortString {
		return name
	}
	sum := digest(subject)
	keep := maxShortString - len(sum) - 1
	for keep > 0 && !utf8.RuneStart(name[keep]) {
		keep--
	}
	return name[:keep] + strings.Repeat("~", maxShortString-keep-len(sum)) + sum
}

func digest(s string) string {
	sum := sha256.Sum256([]byte(s))
	return hex.EncodeToString(sum[:16])
}

func deadQueue(queue string) string    { return ownName("dead", queue) }
func suspectQueue(queue string) string { return ownName("suspect", queue) }

// fromExchange names the exchange that passes one publisher's messages to queue.
func fromExchange(queue, from string) string { return ownName("from-"+digest(from), queue) }

// swapSeparators turns a topic into its routing key, and back.
var swapSeparators = strings.NewReplacer("/", ".", ".", "/").Replace

func bindingKey(pattern string) string {
	levels := strings.Split(swapSeparators(pattern), ".")
	for i, level := range levels {
		if level == "+" {
			levels[i] = "*"
		}
	}
	return strings.Join(levels, ".")
}

// isTopicKey reports whether a routing key stands for a topic that could be
// published again: one with no wildcard for a level.
func isTopicKey(key string) bool {
	for level := range strings.SplitSeq(key, ".") {
		if level == "+" || level == "#" || level == "*" {
			return false
		}
	}
	return key != ""
}
