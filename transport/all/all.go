// Package all registers the memory, RabbitMQ and realm drivers, so that the
// URL alone picks among them:
//
//	import _ "github.com/ferrymq/ferry/transport/all"
package all

import (
	_ "github.com/ferrymq/ferry/transport/amqp"   // amqp, amqps
	_ "github.com/ferrymq/ferry/transport/memory" // memory
	_ "github.com/ferrymq/ferry/transport/realm"  // realm, realms
)
