import "./call.js";
import "./chart.js";
import "./project.js";
